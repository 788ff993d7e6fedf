workspace(name = "provender")

load("//third_party:virtualenv.bzl", "virtualenv")

virtualenv(name = "virtualenv")

register_toolchains("@virtualenv//:toolchain")
