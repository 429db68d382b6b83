"""Builds each arm before training, to reject identical arms and those with another test."""

import copy
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import nn

from pcp_core.comparison.arms import Arm, list_differing_sections, select_data_changes
from pcp_core.comparison.fingerprints import compute_fingerprints
from pcp_core.comparison.sweep import Provenance, Sweep
from pcp_core.converter.conversion import Conversion
from pcp_core.converter.events import WindowEvent
from pcp_core.converter.plan import Plan
from pcp_core.errors import PcpError
from pcp_core.layers.calls import CONV, OPERATIONS
from pcp_core.layers.padding import get_padding_state
from pcp_core.models.info import model_info
from pcp_core.recipes.schema import Recipe
from pcp_core.reporting.progress import Reporter
from pcp_core.runs.experiment import Experiment, build_experiment
from pcp_core.runs.held_out import TrainingRecord
from pcp_core.strategy import ORIGINAL_PADDING, PerAxis, list_components


@dataclass(frozen=True)
class _Inspection:
    provenance: Provenance
    recipe: Recipe
    """With the model's arguments completed by its defaults."""
    test_properties: dict[str, object]


def inspect_arms(sweep: Sweep, trust_code: bool) -> dict[str, Provenance]:
    """Return the provenance of each arm, or raise if the arms cannot be compared."""
    groups: dict[str, list[Arm]] = defaultdict(list)
    for arm in sweep.arms.values():
        groups[json.dumps(select_data_changes(arm.changes))].append(arm)
    inspections = {}
    for arms in groups.values():  # reading the data takes longest, so a group does it once
        arm = arms[0]
        try:
            with torch.random.fork_rng([]):
                experiment = _build_unconverted(sweep, arm, trust_code)
                properties = _compute_test_properties(experiment) if len(groups) > 1 else {}
                for arm in arms:
                    inspections[arm.name] = _inspect_arm(arm, experiment, properties)
        except PcpError as error:
            raise PcpError(f"Arm '{arm.name}': {error}") from error
    _check_comparable(sweep, inspections)
    _check_distinct(sweep, inspections)
    return {name: inspections[name].provenance for name in sweep.arms}


def _build_unconverted(sweep: Sweep, arm: Arm, trust_code: bool) -> Experiment:
    recipe = arm.recipe.model_copy(update={"padding": None, "layers": {}}, deep=True)
    recipe.data.cache_mb = 0
    # Parameter patterns may name those of a learnable strategy, which this model lacks.
    recipe.optimizer = type(recipe.optimizer)()
    source = sweep.find_split_source(arm)
    record = TrainingRecord.from_run(source) if source else None
    return build_experiment(recipe, Reporter(False), record, trust_code=trust_code)


def _inspect_arm(arm: Arm, experiment: Experiment, properties: dict[str, object]) -> _Inspection:
    model, recipe = copy.deepcopy(experiment.model), arm.recipe.model_copy(deep=True)
    example = experiment.task.evaluation_pair(experiment.image_sets["validation"][0])[0][None]
    conversion = Conversion(model, example.nan_to_num(0.0))
    Plan.model_validate({"padding": recipe.padding, "layers": recipe.layers}).apply_to(conversion)
    states = filter(None, map(get_padding_state, model.modules()))
    components = list_components(tuple(state.strategy for state in states))
    strategies = sorted({component.name for component in components})
    architecture: list[str] = []
    if source := model_info(experiment.model).source:
        architecture, recipe.model.arguments = [source.kind, source.name], source.arguments
    code = compute_fingerprints(arm.recipe, strategies, architecture)
    layers = _list_layer_paddings(conversion)
    provenance = Provenance(arm.changes, layers, strategies, architecture, code)
    return _Inspection(provenance, recipe, properties)


def _list_layer_paddings(conversion: Conversion) -> dict[str, str]:
    """Return the padding of each convolution that pads, and of each other converted call."""
    events, paddings = defaultdict(list), {}
    for event in conversion.model_analysis.trace.windows:
        events[event.caller.module].append(event)
    for name, module in conversion.model.named_modules():
        state, names = get_padding_state(module), []
        original = _get_original_padding(module, events[module])
        for operation in sorted(conversion.module_analyses[module].operations.keys() & OPERATIONS):
            kind, dims = OPERATIONS[operation]
            if not (state and state.strategy and operation in state.site.operations):
                names += [original] * (kind == CONV)
            elif isinstance(state.strategy, PerAxis) or state.site.kept_axes:
                strategies = state.get_axis_strategies(dims)
                axes = [original if s is ORIGINAL_PADDING else str(s) for s in strategies]
                names.append("/".join(axes if len(set(axes)) > 1 else axes[:1]))
            else:
                names.append(str(state.strategy))
        if names:
            paddings[name or "(model)"] = " and ".join(dict.fromkeys(names))
    return paddings


def _get_original_padding(module: nn.Module, events: list[WindowEvent]) -> str:
    """Return the name of the strategy that equals the padding of the unconverted `module`."""
    state = get_padding_state(module)
    modes = {state.original_mode if state else getattr(module, "padding_mode", "zeros")}
    for pad in (pad for event in events for pad in event.iterate_pads()):
        value = getattr(pad.caller.module, "value", 0)  # of nn.ConstantPad
        modes.add(f"fill:value={value}" if isinstance(value, int | float) and value else pad.mode)
    return " and ".join(sorted(modes - {"zeros", "constant"})) or "zero"


def _compute_test_properties(experiment: Experiment) -> dict[str, object]:
    """Return what must be equal in all arms, keyed by its name in an error message."""
    task, metrics = experiment.task, experiment.recipe.metrics or []
    checksums = select_test_checksums(experiment.checksums["pixels"])
    inputs, targets = hashlib.sha256(), hashlib.sha256()
    for images in map(experiment.image_sets.__getitem__, checksums):
        for index in range(len(images)):
            x, target = task.evaluation_pair(images[index])
            for digest, tensor in ((inputs, x), (targets, target)):
                digest.update(str(tensor.shape).encode() + tensor.double().numpy().tobytes())
    properties = {"images": checksums, "classes": task.classes, "targets": targets.digest()}
    # With annotations, an input is the arm's preprocessing. Without, it defines the problem.
    if task.target is None:
        noise = torch.rand(target.shape, generator=torch.Generator().manual_seed(0))
        scores = task.summarize([task.measure(target + noise / 10, target, metrics)], metrics)
        properties["inputs"] = inputs.digest()
        properties |= {f"definition of {name}": repr(score) for name, score in scores.items()}
    return dict(properties)


def select_test_checksums(checksums: Mapping[str, str]) -> dict[str, str]:
    """Return the checksums of the test sets, or of the validation set if there are none."""
    tests = {k: v for k, v in checksums.items() if k not in ("train", "validation")}
    return tests or {"validation": checksums["validation"]}


def _check_comparable(sweep: Sweep, inspections: dict[str, _Inspection]) -> None:
    baseline = sweep.baseline
    for name, inspection in inspections.items():
        for key, expected in inspections[baseline.name].test_properties.items():
            if inspection.test_properties[key] == expected:
                continue
            first, second = (select_data_changes(a.changes) for a in (baseline, sweep.arms[name]))
            keys = [k for k in first | second if first.get(k, ...) != second.get(k, ...)]
            is_drawn = key == "images" and not isinstance(baseline.recipe.data.test, dict)
            raise PcpError(
                f"The scores of the arms '{baseline.name}' and '{name}' would not be comparable: "
                f"{' or '.join(keys)} changes the test {key}."
                + " To vary the training data, give data.test a source of its own."
                * is_drawn
            )


def _check_distinct(sweep: Sweep, inspections: dict[str, _Inspection]) -> None:
    for (name, first), (other_name, second) in combinations(inspections.items(), 2):
        sections = set(list_differing_sections(first.recipe, second.recipe)) - {"padding", "layers"}
        layers = first.provenance.layers
        # A format-1 comparison may already hold identical arms, and must still continue.
        have_started = sweep.find_first_run(name) and sweep.find_first_run(other_name)
        if not sections and layers == second.provenance.layers and not have_started:
            paddings = " and ".join(dict.fromkeys(layers.values()))
            raise PcpError(
                f"The arms '{name}' and '{other_name}' are identical: they have the same settings, "
                + (f"and the same padding in each layer ({paddings})." if layers else "and no pad.")
                + " The recipe's `layers` apply after `padding`." * bool(first.recipe.layers)
            )
