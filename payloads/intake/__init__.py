"""From files to a store: finding, decoding, tokenizing and naming."""
