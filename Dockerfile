# `pipeline serve` for an ONNX model, with no torch. See docs/serving.md.
FROM python:3.11-slim
WORKDIR /source
COPY setup.py pyproject.toml README.md LICENSE ./
COPY pipeline pipeline
COPY prototxt_equivalents prototxt_equivalents
COPY data_splits data_splits
RUN pip install --no-cache-dir "click>=8.2" "filelock>=3.13" "h5py>=3.11" "numpy>=2" \
    "onnxruntime>=1.20" "pillow>=11.3" "pydantic>=2.7" "safetensors>=0.5" "simplejpeg>=1.9" \
    "starlette>=0.47" "uvicorn>=0.30"
RUN pip install --no-cache-dir --no-deps .
USER nobody
EXPOSE 8000
ENTRYPOINT ["pipeline", "serve", "--host", "0.0.0.0"]
CMD ["--model", "/model.onnx"]
