package(default_visibility = ["//visibility:public"])

# bazel run //:provender -- demo
alias(
    name = "provender",
    actual = "//provender:launcher",
)

# What tests read or run from outside the four packages.
filegroup(
    name = "project_files",
    srcs = ["//third_party:requirements.txt"] + glob(
        [
            "*.md",
            "LICENSE",
            "Makefile",
            "benchmarks/**",
            "docs/**",
            "examples/**",
            "notebooks/**",
            "pyproject.toml",
        ],
        exclude = ["**/__pycache__/**"],
    ),
)

# bazel run //:example_launcher -- --help
[
    py_binary(
        name = "example_launcher",
        srcs = glob(["examples/*.py"]),
        main = main,
        deps = ["//provender"],
    )
    for main in glob(["examples/launcher.py"])
]
