load("//third_party:python.bzl", "package_library")

package_library(
    name = "assembler",
    deps = ["//payloads"],
)
