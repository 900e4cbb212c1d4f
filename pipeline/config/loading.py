"""From a recipe's name or file, and the user's overrides, to a validated Recipe."""

import inspect
import json
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from pipeline.config.caffe_nets import complete_caffe_nets, solver_table
from pipeline.config.registry import BACKBONES, HEADS, LOSSES, is_built_in
from pipeline.config.schema import (
    GENERAL_RULES,
    HeadSettings,
    HeadSpec,
    Recipe,
    Settings,
    is_caffe,
    is_prototxt,
    one_or_several,
)
from pipeline.runtime.errors import UserError
from pipeline.runtime.locations import bundled

Table = dict[str, Any]
_BACKBONE_KEYS = ("options", "stages", "mean", "scale", "outputs")
_TRAINING_KEYS = (
    *("solver", "linear_probe", "param", "dropout", "loss_weights", "losses", "scl_gamma"),
    *("partial_conv", "augment", "min_area", "mirror", "use_global_stats", "settle_rows"),
)
# Two ways to state one duration: giving one withdraws the other.
_ALTERNATIVES = {"max_iter": "epochs", "stepsize": "step_epochs"}
_ALTERNATIVES |= {second: first for first, second in _ALTERNATIVES.items()}


def recipe_names() -> list[str]:
    """The bundled recipes."""
    return sorted(path.stem for path in bundled("prototxt_equivalents").glob("*.toml"))


def load_recipe(
    name: str,
    dataset: str = "",
    sets: Sequence[str] = (),
    weights: str | None = None,
    earlier: Recipe | None = None,
) -> Recipe:
    """Read and validate a recipe.

    Args:
        name: a bundled recipe, or a TOML file.
        dataset: picks the recipe's `[datasets.NAME]` changes, if it has any.
        sets: `KEY=VALUE` overrides, as --set takes them.
        weights: the starting weights of the fine-tuned net.
        earlier: the recipe of the run that is being repeated. Where the recipe is silent, the
            run keeps its `views.colour_profiles` and its nets' `linear_probe`.
    """
    try:
        table = _read(_find(name, Path()))
        _apply(table, _subtables(table, "datasets").get(dataset, {}))
        table.pop("datasets", None)
        # A new backbone comes first, so that the other assignments are not taken for the old one's.
        for assignment in sorted(sets, key=lambda text: not _key(text).endswith(".arch")):
            _assign(table, assignment)
    except RecursionError:
        raise UserError(f"Recipe {name}: its arrays or tables are nested too deeply.") from None
    if weights:
        table["nets"][_main_net(table)]["weights"] = weights
    complete_caffe_nets(table)
    if isinstance(views := table.setdefault("views", {}), dict):
        views.setdefault("colour_profiles", earlier.views.colour_profiles if earlier else True)
    for net_name, net in _subtables(table, "nets").items():
        if net.get("solver") and net.get("weights") != "scratch":
            before = earlier.nets.get(net_name) if earlier else None
            was_tuned_without = before and before.solver and not before.linear_probe
            net.setdefault("linear_probe", not was_tuned_without)
    with _naming(name):
        recipe = Recipe.model_validate(table)
    return _checked_by_registry(recipe, name)


def _checked_by_registry(recipe: Recipe, name: str) -> Recipe:
    """Check the settings of each head, loss and backbone, and fill in the heads' defaults."""
    heads = {}
    for head, spec in recipe.heads.items():
        with _naming(name, "heads", head):
            cls = HEADS[spec.kind]
            settings = _settings_of(cls, "Head", HeadSettings).model_validate(spec.model_dump())
            cls.shared_settings(recipe)
            if head == recipe.joint_head and not hasattr(cls, "logits"):
                raise UserError("end_to_end needs a fusion as default_head")
        inputs = [_stored_name(recipe, each) for each in spec.inputs]
        heads[head] = HeadSpec.model_validate(settings.model_dump(mode="json") | {"inputs": inputs})
    for net, net_spec in recipe.nets.items():
        for loss, term in net_spec.losses.items():
            with _naming(name, "nets", net, "losses", loss):
                # Strictly, as the function gets these values as they are.
                options = json.dumps(term.options, default=str)
                _keywords_of(LOSSES[loss]).model_validate_json(options, strict=True)
        if net_spec.arch in BACKBONES:
            with _naming(name, "nets", net):
                model = _settings_of(BACKBONES[net_spec.arch], "Backbone", Settings)
            with _naming(name, "nets", net, "options"):
                model.model_validate(net_spec.options)
        elif net_spec.options:
            raise UserError(
                f"Recipe {name}: nets.{net}.options: {net_spec.arch} takes none. If a plug-in "
                "defines it, load that with `pipeline --plugin FILE.py`."
            )
    return recipe.model_copy(update={"heads": heads})


def _stored_name(recipe: Recipe, name: str) -> str:
    """The head's input `name`, where `feature3` of a frozen CNN is stored as `feature`."""
    owner, _, output = name.partition(".")
    net = recipe.nets[owner]
    is_cut = net.stages or not (is_caffe(net.arch) or net.arch in BACKBONES)
    return f"{owner}.feature" if output == "feature3" and net.kind == "frozen" and is_cut else name


def _settings_of(cls: Any, base: str, settings_base: type[Settings]) -> type[Settings]:
    """Return `cls.Settings`, after checking that `cls` derives from the class named `base`.

    That class imports this package, so it is compared by name.
    """
    if not any(c.__name__ == base and is_built_in(c) for c in getattr(cls, "__mro__", ())):
        raise UserError(f"{cls.__name__} must be a subclass of pipeline.{base}")
    if not (inspect.isclass(cls.Settings) and issubclass(cls.Settings, settings_base)):
        raise UserError(f"{cls.__name__}.Settings must be a subclass of {base}.Settings")
    return cls.Settings


def _keywords_of(loss: Callable[..., Any]) -> type[BaseModel]:
    """The parameters of a loss function after `outputs` and `labels`, as a model."""
    parameters = list(inspect.signature(loss).parameters.values())
    if not inspect.isfunction(loss) or len(parameters) < 2:
        raise UserError(f"{loss.__name__} must be a function of (outputs, labels, ...)")
    named = [each for each in parameters[2:] if each.kind is not each.VAR_KEYWORD]
    if any(each.name == "weight" for each in named):
        raise UserError(f"weight is the loss's own factor: rename it in {loss.__name__}")
    fields: dict[str, Any] = {
        each.name: (
            Any if each.annotation is each.empty else each.annotation,
            ... if each.default is each.empty else each.default,
        )
        for each in named
    }
    config = ConfigDict(
        extra="forbid" if named == parameters[2:] else "allow",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )
    return create_model("Options", __config__=config, __module__=loss.__module__, **fields)


@contextmanager
def _naming(recipe: str, *path: str) -> Iterator[None]:
    """Turn a fault in the table at `path` into one line that names its key."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, (*path, *first["loc"])))
        reason = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
        reason = reason.removeprefix("Value error, ")
        raise UserError(f"Recipe {recipe}: {key + ': ' if key else ''}{reason}.") from None
    except UserError as error:
        raise UserError(f"Recipe {recipe}: {'.'.join(path)}: {str(error).rstrip('.')}.") from None


def _subtables(table: Table, key: str) -> dict[str, Table]:
    found = table.get(key, {})
    if not (isinstance(found, dict) and all(isinstance(each, dict) for each in found.values())):
        raise UserError(f"In a recipe, {key} holds tables only, such as [{key}.NAME].")
    return found


def _find(name: str, beside: Path) -> Path:
    if name in recipe_names():
        return bundled("prototxt_equivalents") / f"{name}.toml"
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    raise UserError(f"No recipe {name}: give a TOML file or one of {', '.join(recipe_names())}.")


def _read(path: Path, children: tuple[Path, ...] = ()) -> Table:
    if path.resolve() in children:
        raise UserError(f"Recipe {path} extends itself.")
    try:
        own = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"Recipe {path} is not UTF-8 text: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"Recipe {path} is not valid TOML: {error}.") from None
    _anchor_files(own, path.parent)
    parent = own.pop("extends", None)
    table = _read(_find(str(parent), path.parent), (*children, path.resolve())) if parent else {}
    _apply(table, own)
    return table


def _anchor_files(table: Table, folder: Path) -> None:
    """Make the paths in `table` absolute, for files that lie in the recipe's `folder`."""
    for key, value in table.items():
        if isinstance(value, dict):
            _anchor_files(value, folder)
        elif _names_a_file(key, value):
            file = folder / str(value).replace("\\", "/")
            if file.is_file():
                table[key] = str(file.absolute())


def _names_a_file(key: str, value: Any) -> bool:
    if key == "arch":
        return is_prototxt(str(value))
    return key in ("weights", "solver", "extends", "mean") and value not in recipe_names()


def _apply(table: Table, changes: Table) -> None:
    """Merge `changes` into `table`. A new arch or a frozen kind first drops the old net's keys."""
    nets, changed = table.get("nets"), changes.get("nets")
    if isinstance(nets, dict) and isinstance(changed, dict):
        for name in nets.keys() & changed.keys():
            old, new = nets[name], changed[name]
            if not (isinstance(old, dict) and isinstance(new, dict)):
                continue
            if "arch" in old and "arch" in new:
                _forget_backbone(old, str(new["arch"]))
            if "solver" in old and new.get("kind") == "frozen":
                for key in ("heads", "datasets"):
                    _subtables(table, key)
                _freeze_net(table, name)
    _merge(table, changes)


def _merge(table: Table, changes: Table) -> None:
    for key in changes.keys() & _ALTERNATIVES.keys():
        table.pop(_ALTERNATIVES[key], None)
    for key, value in changes.items():
        if isinstance(value, dict):
            if not isinstance(table.get(key), dict):
                table[key] = {}
            _merge(table[key], value)
        elif key.endswith("solver") and isinstance(value, str) and "inputs" not in table | changes:
            table[key] = solver_table(Path(value), table.get(key))
        else:
            table[key] = value


def _key(assignment: str) -> str:
    return assignment.partition("=")[0].strip()


def _assign(table: Table, assignment: str) -> None:
    _, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, not {assignment!r}.")
    path = _key(assignment).split(".")
    if path[0] == "solver":
        path = ["nets", _main_net(table, tuned_only=True), *path]
    try:
        change = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        change = text  # a bare word, as shells leave it
    for part in reversed(path):
        change = {part: change}
    _apply(table, change)


def _main_net(table: Table, tuned_only: bool = False) -> str:
    """The net that `solver.KEY` and --weights mean."""
    nets = _subtables(table, "nets")
    names = [name for name, net in nets.items() if "solver" in net]
    if not names and tuned_only:  # a solver turns a frozen Caffe net into a fine-tuned one
        names = [name for name, net in nets.items() if is_caffe(str(net.get("arch")))]
    if not names and tuned_only:
        raise UserError("This recipe fine-tunes no net, so it has no solver to set.")
    if len(names := names or (["scene"] if "scene" in nets else list(nets))) != 1:
        raise UserError(f"Say which net is meant: --set nets.NAME.KEY=VALUE ({', '.join(names)}).")
    return names[0]


# What a recipe keeps when a net is frozen or gets a new `arch`


def _freeze_net(recipe: Table, name: str) -> None:
    """Remove from `recipe` the training of the net `name`, and the heads of its classifiers."""
    net, heads = recipe["nets"][name], recipe.get("heads", {})
    for key in _TRAINING_KEYS:
        net.pop(key, None)
    if net.get("kind") == "stages":
        net.setdefault("stages", [])  # a Caffe net is then still cut into three
    elif len(net.get("stages", ())) != 3:
        net.pop("stages", None)
    for head, table in list(heads.items()):
        if any(str(each).startswith(f"{name}.logits") for each in table.get("inputs", ())):
            del heads[head]
    recipe["default_head"] = [
        head for head in one_or_several(recipe.get("default_head", [])) if head in heads
    ]
    recipe["end_to_end"] = False
    for changes in recipe.get("datasets", {}).values():
        changes.get("nets", {}).get(name, {}).pop("solver", None)


def _forget_backbone(net: Table, arch: str) -> None:
    """Remove from the table `net` what belongs to its backbone, and not to the new `arch`."""
    old, arch = str(net["arch"]).removeprefix("timm/"), arch.removeprefix("timm/")
    if old != arch and net.get("linear_probe") is False:  # the paper's own net goes without
        del net["linear_probe"]
    if old == "googlenet" and is_prototxt(arch):  # its recipes state what a prototxt states itself
        for key in ("param", "loss_weights", "dropout"):
            net.pop(key, None)
    # A prototxt has no weights of its own, and is usually an edited copy of the net before.
    if old == arch or (is_prototxt(arch) and is_caffe(old)):
        return
    same_layers = old.partition(".")[0] == arch.partition(".")[0]
    weights = str(net.get("weights"))
    # A new tag beside a user's file only says how that file's inputs are normalised.
    if weights != "scratch" and not (same_layers and Path(weights).expanduser().is_file()):
        net.pop("weights", None)
    if same_layers:
        return
    for key in _BACKBONE_KEYS:
        net.pop(key, None)
    rules = net["param"] if isinstance(net.get("param"), dict) else {}
    # All or none: where only some names recur, as bn1 does, they mean other layers.
    if (layers := rules.keys() - GENERAL_RULES) and not layers <= _layer_names(arch):
        net["param"] = {name: rule for name, rule in rules.items() if name in GENERAL_RULES}


def _layer_names(arch: str) -> frozenset[str]:
    if is_caffe(arch) or "/" in arch or arch in BACKBONES:
        return frozenset()
    return BACKBONES["timm"].layer_names(arch)
