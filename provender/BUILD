load("//third_party:python.bzl", "package_library")

package_library(
    name = "provender",
    deps = ["//assembler"],
)

py_binary(
    name = "launcher",
    srcs = ["__main__.py"],
    main = "__main__.py",
    visibility = ["//visibility:public"],
    deps = [":provender"],
)
