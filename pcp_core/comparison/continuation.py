"""Records what each arm is trained with, and refuses to continue with anything else."""

from dataclasses import replace
from itertools import combinations

from pcp_core.comparison.arms import Arm, list_differing_sections
from pcp_core.comparison.fingerprints import (
    compute_fingerprints,
    create_code_error,
    list_changed_code,
)
from pcp_core.comparison.inspection import inspect_arms
from pcp_core.comparison.sweep import Provenance, Sweep
from pcp_core.errors import PcpError
from pcp_core.recipes.loading import list_changed_sections


def record_sweep(sweep: Sweep, trust_code: bool) -> Sweep:
    """Validate `sweep` against its directory, write its record, and return it with provenances.

    If all runs are finished, neither the data nor the user's code is needed.
    """
    sweep.check_directory()
    will_train = not all(trial.details_path.is_file() for trial in sweep.list_trials())
    sweep = _merge_record(sweep, {}, check_code=will_train)
    provenances = {}
    if will_train and sweep.arms.keys() - sweep.provenances.keys():
        provenances = inspect_arms(sweep, trust_code)
    with sweep.lock_record():
        # Another shard may have written the record during the inspection.
        sweep = _merge_record(sweep, provenances, check_code=will_train)
        _check_shared_code(sweep)
        sweep.write_record()
    return sweep


def _merge_record(sweep: Sweep, provenances: dict[str, Provenance], *, check_code: bool) -> Sweep:
    """Return `sweep` with the stored provenances that still apply, and else with `provenances`."""
    if sweep.find_first_run() is None:
        return replace(sweep, provenances=provenances)
    stored = Sweep.from_directory(sweep.path)
    sections = [s for s in list_changed_sections(stored.recipe, sweep.recipe) if s != "padding"]
    if sections:
        raise PcpError(
            f"{sweep.path} was started with another {' and '.join(sections)}. "
            "Restore the recipe, or choose another directory with --out."
        )
    valid = dict(stored.provenances)
    for name, arm in sweep.arms.items():
        provenance, run = valid.get(name), sweep.find_first_run(name)
        if provenance:
            changes = provenance.changes
        elif run:  # in format 1, an arm changes only the padding
            changes = {"padding": run.read_recipe()["padding"]}
        else:
            continue
        previous = Arm(name, changes, sweep.recipe)
        sections = list_differing_sections(previous.recipe, arm.recipe)
        if run and sections:
            raise PcpError(
                f"The arm '{name}' of {sweep.path} was started with another "
                f"{' and '.join(sections)}. Restore its overrides, or give it another name."
            )
        code_changes = _list_code_changes(arm, provenance) if provenance and check_code else []
        if run and code_changes:
            raise create_code_error(name, code_changes)
        if sections or code_changes:
            del valid[name]  # it has no runs, so it can be inspected again
    if any(sweep.find_first_run(name) is None for name in provenances.keys() - valid.keys()):
        sweep.get_cache_path("costs").unlink(missing_ok=True)  # a name may denote another arm now
    return replace(sweep, provenances=provenances | valid)


def _check_shared_code(sweep: Sweep) -> None:
    """Reject arms that separate calls trained with different versions of the same code."""
    provenances = {
        name: sweep.provenances[name] for name in sweep.arms if name in sweep.provenances
    }
    for (name, first), (other_name, second) in combinations(provenances.items(), 2):
        keys = {
            k
            for k in first.changes | second.changes
            if first.changes.get(k) != second.changes.get(k)
        }
        sections = {key.partition(".")[0] for key in keys if not key.startswith("model.arguments")}
        shared = {k: v for k, v in first.code.items() if k.partition(".")[0] not in sections}
        if changes := list_changed_code(shared, second.code):
            raise PcpError(
                f"The arms '{name}' and '{other_name}' were started with different code: "
                f"{'; '.join(changes)}. Leave one out, or choose another directory with --out."
            )


def _list_code_changes(arm: Arm, provenance: Provenance) -> list[str]:
    actual = compute_fingerprints(arm.recipe, provenance.strategies, provenance.architecture)
    return list_changed_code(provenance.code, actual)
