"""An exported ONNX model, run with no torch."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.config.schema import Views
from pipeline.encoding.onnx_graph import open_session
from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.artefacts import DamagedFile, check_header
from pipeline.tagging.answers import PredictionArrays

Outputs = Mapping[str, np.ndarray]  # each float32 [images, 1, dim], as a net's features are


class OnnxModel:
    """The export in the file `path`, or in its `content`. Several threads may call it at once."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        if not (content or path.is_file()):
            raise UserError(f"There is no model file {path}.")
        try:
            self._session = open_session(content or path, threads=1)
        except Exception:  # ONNX Runtime's kinds share no other base
            raise DamagedFile(path, "onnx") from None
        found = self._session.get_modelmeta().custom_metadata_map
        check_header(path, found, "onnx")
        is_checked = not content and found["version"] != "1"  # that version has no checksum
        if is_checked and not checksums.matches(path, found.get("checksum", "")):
            raise DamagedFile(path, "onnx")
        self._fact = fact = lambda key, default="null": json.loads(found.get(key, default))
        self.classes, self.tags = tuple(fact("classes")), tuple(fact("tags", "[]"))
        self.views, self.is_calibrated = Views(**fact("views")), fact("calibrated")
        self.rejects_unfamiliar = fact("rejects_unfamiliar", "false")
        self.outputs = [output.name for output in self._session.get_outputs()]
        if not (self.is_calibrated or self.rejects_unfamiliar) and self.classes:
            self.outputs.remove("familiar")  # it is always true

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """The `outputs` for `images`, each uint8 [side, side, 3]."""
        rows = [self._session.run(self.outputs, {"pixels": image[None]}) for image in images]
        return {
            name: np.stack([row[n].reshape(1, -1) for row in rows], dtype=np.float32)
            for n, name in enumerate(self.outputs)
        }

    def scorer(self, top_k: int, precision: float | None) -> Callable[[Outputs], PredictionArrays]:
        """The function that answers a batch, by the file's thresholds for `precision` or more."""
        stored = [self._fact("thresholds"), self._fact("tag_thresholds", "{}")]
        parts = [
            each for each, names in zip(stored, (self.classes, self.tags), strict=True) if names
        ]
        levels = sorted(set(parts[0]).intersection(*parts), key=float)
        level = next((key for key in levels if precision and float(key) >= precision), None)
        if precision and not level:
            raise UserError(
                f"This ONNX model holds thresholds for {', '.join(levels) or 'no precision'}: ask "
                "for less, or use the .safetensors export."
            )
        least, of_tags = stored[0].get(level), np.array(stored[1].get(level, 0.5))

        def score(outputs: Outputs) -> PredictionArrays:
            flat = {k: v[:, 0, 0] if k == "familiar" else v[:, 0] for k, v in outputs.items()}
            is_sure = None
            if least is not None:
                is_sure = (flat["probabilities"].max(1) >= least) & (flat["familiar"] > 0)
            rejects = self.rejects_unfamiliar
            return PredictionArrays(flat, self.classes, self.tags, top_k, rejects, is_sure, of_tags)

        return score
