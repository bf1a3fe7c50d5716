"""A counterexample's case, checked before any library can be blamed for it."""

from pathlib import Path

from gradoracle.cases import Case, Observation, Variant
from gradoracle.cases.counterexample import Counterexample, parts_fitting
from gradoracle.conformance.properties import all_properties, case_type_of
from gradoracle.errors import not_one_of


def stored_case(stored: Counterexample, path: Path, *, ask_oracle: bool = True) -> Case:
    cell = stored.cell
    case_type = case_type_of(cell.property_id)
    if case_type is None:
        raise not_one_of(f"property in {path}:", cell.property_id, all_properties())
    case = stored.load_case(case_type, path)
    # A rule's oracle is in its backend, which is not loaded yet.
    if ask_oracle and (prop := all_properties().get(cell.property_id)):
        judge = prop.judge(Variant(name=cell.variant, operation=prop.operation.name), cell.dtype)
        with parts_fitting(path):
            judge(case, [Observation({})] * cell.world_size)
    return case
