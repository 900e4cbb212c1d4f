"""Bringing the records of earlier formats up to date, in memory."""

from pipeline.config.schema import FusionTraining
from pipeline.store.artefacts import Info

# The heads of version 1 that `fuse` did not train, with their settings' defaults then.
_UNTRAINED_HEADS: dict[str, Info] = {
    "product": {"powers": []},
    "svm": {
        "solver": "gram",
        "cost": [1.0],
        "bias": 1,
        "view": "mean",
        "scaling": "unit",
        "balanced": False,
    },
}


def run_from_version_1(record: Info) -> Info:
    """Version 2 records what its heads' classes say, so that a run can be listed without them."""
    if "heads" in record:
        return record
    recipe, heads = record["recipe"], {}
    for name, spec in recipe["heads"].items():
        defaults = _UNTRAINED_HEADS.get(spec["kind"], {})
        stated = {key: value for key, value in spec.items() if value != defaults.get(key)}
        shared = None if defaults else FusionTraining(**recipe["fusion"]).stated()
        step = "svm" if spec["kind"] == "svm" else "fuse"
        if spec["kind"] == "product" and len(spec["inputs"]) == 1:
            step = "extract-features"
        heads[name] = {"settings": stated, "shared_settings": shared, "step": step}
    return record | {"heads": heads}


def head_from_version_1(info: Info) -> Info:
    """Version 2 lists every value that fitting chose, where version 1 had only an SVM's cost."""
    return {"chosen": {"cost": info["cost"]} if "cost" in info else {}} | info
