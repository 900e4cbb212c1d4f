"""The settings that shape a head's accuracy, and those in which several heads differ."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.experiments.run import Run
from pipeline.store.artefacts import Info

_OF_WHOLE_RUN = {"views", "validation", "folds", "end_to_end"}


def settings_of(run: Run, heads: Sequence[str]) -> Info:
    """What the fitted `heads` of `run` depend on, but for seed and split, by --set's keys."""
    recipe, record = run.recipe, run.record
    table = recipe.model_dump(mode="json")
    used = {key: table[key] for key in sorted(_OF_WHOLE_RUN)} | {"precision": record.precision}
    infos = {head: run.head_info(head) for head in heads}
    used["nets"] = {
        net: _net_settings(run, net)
        for head in heads
        for net in (*run.head_spec(head).nets, *recipe.joint_nets)
    }
    # As fitted, which `svm --cost` can make other than the recipe says.
    used["heads"] = {head: info["spec"] for head, info in infos.items()}
    if recipe.end_to_end:
        used["joint_solver"] = table["joint_solver"]
    if recipe.end_to_end or any(run.head_record(head).shared_settings for head in heads):
        used["fusion"] = table["fusion"]
    return dict(_flat(used))


def differing(rows: Sequence[Info]) -> list[str]:
    """The keys whose values differ among `rows`, which are from `settings_of`.

    A net or head that only some rows have is compared among those. Its arch tells the rows apart.
    """
    parts = [set(map(_part, row)) for row in rows]

    def differs(key: str) -> bool:
        values = [
            row.get(key)
            for row, own in zip(rows, parts, strict=True)
            if _part(key) in own or key.endswith(".arch")
        ]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for row in rows for key in row)))


def _part(key: str) -> str:
    first, *rest = key.split(".")
    return f"{first}.{rest[0]}" if first in ("nets", "heads") else first


def _net_settings(run: Run, net: str) -> Info:
    spec = run.recipe.nets[net]
    return spec.model_dump(mode="json") | {
        "arch": spec.arch_name,
        "weights": _weights(run, net),
        "int8": run.record.nets[net].int8,
        # A multiplier of 1 is the same as none.
        "param": {name: rule.stated() for name, rule in spec.param.items()},
    }


def _weights(run: Run, net: str) -> str:
    record = run.record.nets[net]
    if record.weights == f"hf:timm/{run.recipe.nets[net].arch}":
        return "published"  # the arch says which
    if record.published or not record.weights_hash:
        return record.weights
    return f"{record.weights} ({record.weights_hash[:6]})"  # files of one name may differ


def _flat(table: Info, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
