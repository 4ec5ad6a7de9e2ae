load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

COMMANDS = {
    "cache": "cache.py",
    "check_data": "check_data.py",
    "compress": "compress.py",
    "distill": "distill.py",
    "count": "count.py",
    "evaluate": "evaluate.py",
    "explain": "explain.py",
    "export": "export/__main__.py",
    "predict": "predict.py",
    "review": "review.py",
    "serve": "serve.py",
    "train": "train.py",
}

py_library(
    name = "library",
    srcs = glob(["bcn_keras/**/*.py"]),
    data = glob(["bcn_keras/**/*.html", "bcn_keras/**/*.js"]),
    imports = ["."],
    visibility = ["//visibility:public"],
    deps = [
        "@pypi//absl_py",
        "@pypi//ai_edge_litert",
        "@pypi//charset_normalizer",
        "@pypi//faiss_cpu",
        "@pypi//filelock",
        "@pypi//h5py",
        "@pypi//huggingface_hub",
        "@pypi//imagecodecs",
        "@pypi//importlib_resources",
        "@pypi//jinja2",
        "@pypi//joblib",
        "@pypi//keras",
        "@pypi//keras_cv",
        "@pypi//keras_hub",
        "@pypi//matplotlib",
        "@pypi//numpy",
        "@pypi//onnx",
        "@pypi//onnxruntime",
        "@pypi//openpyxl",
        "@pypi//pi_heif",
        "@pypi//pillow",
        "@pypi//protobuf",
        "@pypi//psutil",
        "@pypi//pyarrow",
        "@pypi//python_dateutil",
        "@pypi//python_multipart",
        "@pypi//pyyaml",
        "@pypi//safetensors",
        "@pypi//scikit_image",
        "@pypi//scikit_learn",
        "@pypi//scipy",
        "@pypi//sentencepiece",
        "@pypi//starlette",
        "@pypi//tensorboard",
        "@pypi//tensorflow",
        "@pypi//tensorflow_datasets",
        "@pypi//tf2onnx",
        "@pypi//threadpoolctl",
        "@pypi//tifffile",
        "@pypi//tqdm",
        "@pypi//uvicorn",
    ],
)

[
    py_binary(
        name = command,
        srcs = ["bcn_keras/" + file],
        legacy_create_init = False,
        main = "bcn_keras/" + file,
        deps = [":library"],
    )
    for command, file in COMMANDS.items()
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        [
            "experiments/**/*.py",
            "tests/**/*.py",
        ],
        exclude = ["tests/**/test_*.py"],
    ),
    data = glob([
        "docs/*",
        "experiments/**/*.flags",
        "experiments/**/*.md",
        "experiments/**/*.txt",
        "tests/promises/**",
    ]) + [
        "BUILD",
        "CHANGELOG.md",
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "requirements.txt",
    ],
    deps = [
        ":library",
        "@pypi//build",
        "@pypi//flit_core",
        "@pypi//grpcio",
        "@pypi//httpx",
        "@pypi//hypothesis",
        "@pypi//packaging",
        "@pypi//pytest",
        "@pypi//selenium",
        "@pypi//tensorflow_serving_api",
    ],
)

[
    py_test(
        name = test.removesuffix(".py").replace("/", "_"),
        size = "large",
        srcs = [
            test,
            "tests/run_pytest.py",
        ],
        args = [test],
        legacy_create_init = False,
        main = "tests/run_pytest.py",
        deps = [":test_support"],
    )
    for test in glob(["tests/**/test_*.py"])
]
