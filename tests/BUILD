load("//third_party:python.bzl", "pytest_files")

# Everything here but the test files: conftest.py, shared modules and fixtures.
py_library(
    name = "support",
    data = ["//:project_files"] + glob(
        ["**"],
        exclude = [
            "**/*_test.py",
            "**/__pycache__/**",
            "BUILD",
        ],
    ),
    deps = ["//provender"],
)

pytest_files(
    main = "bazel_main.py",
    quick = [
        "assembler/planner_test.py",
        "payloads/*_test.py",
    ],
    deps = [":support"],
)
