from pathlib import Path

from setuptools import find_packages, setup

# The two data folders sit at the top of the checkout and inside the package once installed.
DATA_FOLDERS = {f"pipeline.{name}": name for name in ("prototxt_equivalents", "data_splits")}
EXTRAS = {
    "cluster": ["distributed>=2025.1"],
    "heic": ["pillow-heif>=0.18"],
    "jxl": ["imagecodecs>=2025.3.30"],  # BSD; pillow-jxl-plugin is GPL
    "raw": ["rawpy>=0.25"],  # older ones unpack a whole file to tell its size
    # The bound is botocore's. Stated here, it keeps pip from taking a later one and backtracking.
    "s3": ["python-dateutil<3", "s3fs>=2025.1"],
    "tensorboard": ["tensorboard>=2.18"],
}
EXTRAS["all"] = [package for packages in EXTRAS.values() for package in packages]
EXTRAS["dev"] = [
    *EXTRAS["all"],
    "hypothesis",
    "mypy",
    "playwright",
    "pytest",
    "pytest-xdist",
    "ruff",
    "transformers>=5.6",  # the tests compare SigLIP with its own
]

setup(
    name="scene-pipeline",
    version="0.3.0",
    description="Scene recognition with G-MS2F, FOSNet and modern frozen streams",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11.4,<3.15",  # ONNX Runtime has no wheel for 3.15
    packages=[*find_packages(include=["pipeline", "pipeline.*"]), *DATA_FOLDERS],
    package_dir=DATA_FOLDERS,
    package_data={
        "": ["*.toml", "*.npz", "*.html", "*.css", "*.js", "*.svg", "py.typed"],
        "pipeline.datasets": ["sample.tar.xz"],
        "pipeline.nets.caffe": ["published/*.prototxt"],
    },
    install_requires=[
        "click>=8.2",
        "filelock>=3.13",
        "fsspec[http]>=2024.2",
        "h5py>=3.11",
        "huggingface-hub>=0.34",
        "jinja2>=3.1",
        "joblib>=1.3",
        "liblinear-official>=2.47",
        "lxml>=5",
        "matplotlib>=3.8",
        "numpy>=2",
        "onnx>=1.17",
        "onnxruntime>=1.20",
        "onnxscript>=0.5",
        "pillow>=11.3",
        "platformdirs>=4",
        "protobuf>=5",
        "pyarrow>=16",
        "pydantic>=2.7",
        "requests>=2.32",
        "safetensors>=0.5",
        "scikit-learn>=1.6",
        "scipy>=1.13",
        "sentencepiece>=0.2",
        "simplejpeg>=1.9",
        "starlette>=0.47",
        "threadpoolctl>=3.5",
        "timm>=1.0.20",
        "torch>=2.8",
        "torchvision>=0.23",
        "tqdm>=4.66",
        "urllib3>=2",  # older ones take a download that is cut short for a whole one
        "uvicorn>=0.30",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["pipeline = pipeline.cli:main"]},
)
