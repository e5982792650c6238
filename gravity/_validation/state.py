"""Validates state updates against the optional state type, and applies its reducers."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError

from gravity._validation.core_schemas import list_nodes, reads_other_fields
from gravity._validation.json_data import MAX_VALUE, copy_json, dump_json, format_validation_error, to_json
from gravity._validation.reducers import append
from gravity._validation.suggestions import suggest_name
from gravity._validation.type_validator import FailFastValidator
from gravity.aliases import Json
from gravity.errors import ConfigError, LimitError, ToolError

log = logging.getLogger("gravity")

_LARGE_UPDATE_LENGTH = 100_000

type State = Mapping[str, Json]


@dataclass(frozen=True, slots=True)
class Reducer:
    """A field's function `(old, new) -> value`. `validator` takes a list of one value of the field's type."""

    function: Callable[[Any, Any], Any]
    validator: FailFastValidator

    def apply(self, old: object, update: Json, is_large: bool) -> object:
        # A value of the field's type arrives as such. Anything else, like one item for a list, arrives as data.
        with contextlib.suppress(ValidationError):
            (update,) = self.validator.validate_python([update], is_large=is_large)
        return self.function(old, update)


class StateRules:
    """Turns updates into new values. An update that does not fit raises `ToolError`, and none of it counts."""

    def __init__(self, model: type[BaseModel] | None, locked: Mapping[str, str] | None = None) -> None:
        """`locked` are fields that another agent reduces, by that agent. Without its type they would be overwritten."""
        self.model = model
        self.fields = model.model_fields if model else {}
        self.reducers: dict[str, Reducer] = {}
        self._locked = locked or {}
        for name, field in self.fields.items():
            for function in field.metadata:
                if callable(function) and not isinstance(function, type):
                    holder: Any = tuple.__class_getitem__(field.annotation)
                    adapter = TypeAdapter(holder, config=ConfigDict(arbitrary_types_allowed=True))
                    self.reducers[name] = Reducer(function, FailFastValidator(adapter.core_schema))

    def reduce(self, state: State, *updates: State, assign: bool = False) -> dict[str, Json]:
        """The fields that `updates` change, with their new values. With `assign`, no reducer is applied."""
        changes: dict[str, Json] = {}
        try:
            for update in updates:
                self._check_unlocked(update)
                changes |= self._apply_update({**state, **changes}, update, assign)
            if len(dump_json({**state, **changes})) > MAX_VALUE:
                raise LimitError(f"it would be larger than {MAX_VALUE:,} characters")
        except ValidationError as error:
            problem = format_validation_error(error)
        except (ConfigError, LimitError) as error:
            problem = str(error)
        except Exception as error:
            log.exception("A reducer or validator of the state raised")
            problem = f"reducing it raised {type(error).__name__}."
        else:
            return changes
        raise ToolError(f"The state update was refused: {problem}")

    def _check_unlocked(self, update: State) -> None:
        for name in update.keys() & self._locked.keys():
            problem = f"{name!r} has a reducer in the state_type of {self._locked[name]!r}, which this agent lacks."
            log.error("A state update was refused: %s Give both agents that state_type.", problem)
            raise ConfigError(problem)

    def _apply_update(self, state: State, update: State, assign: bool) -> State:
        if self.model is None:
            return update
        self._check_names(self.model, update)
        if update and not assign and self._has_independent_fields:
            return self._apply_to_named_fields(state, update)
        stored = {name: state[name] for name in self.fields if name in state}
        instance = self._build_instance(stored, update, assign)
        changes = _find_changes(state, instance.model_dump(round_trip=True))
        return self._drop_revalidation_changes(stored, update, changes)

    def _check_names(self, model: type[BaseModel], update: State) -> None:
        if model.model_config.get("extra") != "allow":
            for name in update.keys() - self.fields.keys():
                raise ConfigError(f"{model.__name__} has no field {name!r:.200}.{suggest_name(name, self.fields)}")
        for name in update.keys() & self._unstorable_names:
            if not update[name] or update[name] == self.fields[name].default:
                continue
            problem = f"{name!r} is a secret or is excluded from serialization, so its value would be lost."
            log.error("A state update was refused: %s Keep it in deps.", problem)
            raise ConfigError(problem)

    def _apply_to_named_fields(self, state: State, update: State) -> State:
        """Validate only what `update` names, and of a list that it appends to, only the new items."""
        appended = {name for name in update.keys() & self._appendable_names if type(state.get(name)) is list}
        needed = [name for name, field in self.fields.items() if name in update or field.is_required()]
        stored: State = {name: [] if name in appended else state[name] for name in needed if name in state}
        instance = self._build_instance(stored, update, assign=False)
        dumped = instance.model_dump(round_trip=True, include=update.keys() | (self.fields.keys() - state.keys()))
        changes = _find_changes({**state, **stored}, dumped)
        for name in appended & changes.keys():
            changes[name] = state[name] + changes[name]
        return changes

    def _build_instance(self, stored: State, update: State, assign: bool) -> BaseModel:
        values = _copy_state({**stored, **update})
        is_large = len(dump_json(update)) > _LARGE_UPDATE_LENGTH
        reduced_names = () if assign else update.keys() & self.reducers.keys()
        if reduced_names:
            old = self._validate(_copy_state(stored))
            for name in reduced_names:
                values[name] = self.reducers[name].apply(getattr(old, name), values[name], is_large)
        return self._validate(values, is_large)

    def _drop_revalidation_changes(self, stored: State, update: State, changes: dict[str, Json]) -> State:
        """A validator that is not idempotent must not change a field again whenever another one is updated."""
        suspects = (changes.keys() & stored.keys()) - update.keys()
        if suspects and update:
            with contextlib.suppress(ValidationError):
                drift = _find_changes(stored, self._validate(_copy_state(stored)).model_dump(round_trip=True))
                for name in suspects & drift.keys():
                    if drift[name] == changes[name]:
                        del changes[name]
        return changes

    def _validate(self, values: dict[str, Any], is_large: bool = False) -> BaseModel:
        try:
            instance = self._validator.validate_python(values, by_name=True, is_large=is_large)
        except ValidationError:
            if not self._validator.needs_json_mode:
                raise
            instance = self._validator.validate_json(dump_json(to_json(values, "The state")), by_name=True)
        return cast(BaseModel, instance)

    @functools.cached_property
    def _has_independent_fields(self) -> bool:
        """Whether no code of the type can read one field while it validates or serializes another."""
        assert self.model is not None
        decorators = self.model.__pydantic_decorators__
        hooks = (decorators.model_validators, decorators.model_serializers, decorators.field_serializers)
        if any(hooks) or self.model.__pydantic_post_init__ or self.model.__pydantic_custom_init__:
            return False
        return not any(reads_other_fields(node) for node in list_nodes(self.model.__pydantic_core_schema__))

    @functools.cached_property
    def _unstorable_names(self) -> frozenset[str]:
        return frozenset(name for name, field in self.fields.items() if field.exclude or _has_secret(field.annotation))

    @functools.cached_property
    def _appendable_names(self) -> frozenset[str]:
        """The lists that `append` reduces, and that have no rule about the list as a whole."""
        assert self.model is not None
        validators = self.model.__pydantic_decorators__.field_validators.values()
        validated_names = {name for validator in validators for name in validator.info.fields}
        return frozenset(
            name
            for name, field in self.fields.items()
            if field.metadata == [append] and get_origin(field.annotation) is list
            if not validated_names & {name, "*"}
        )

    @functools.cached_property
    def _validator(self) -> FailFastValidator:
        assert self.model is not None
        return FailFastValidator(TypeAdapter(self.model).core_schema)


def _has_secret(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type) and issubclass(kind, Secret | SecretBytes | SecretStr):
        return True
    return any(_has_secret(argument) for argument in get_args(annotation))


def _copy_state(state: State) -> dict[str, Any]:
    """A copy for validators and reducers, which may change their arguments."""
    return {name: copy_json(value) for name, value in state.items()}


def _find_changes(state: State, dumped: Mapping[str, object]) -> dict[str, Json]:
    """The fields of `dumped` that differ from `state`, as JSON. Only those are converted."""
    candidates = {name: value for name, value in dumped.items() if not _is_stored(state, name, value)}
    return {
        name: value for name, value in to_json(candidates, "The state").items() if not _is_stored(state, name, value)
    }


def _is_stored(state: State, name: str, value: object) -> bool:
    return name in state and type(state[name]) is type(value) and state[name] == value


def get_state_rules(state_type: object) -> StateRules:
    """The rules for a `state_type=` argument."""
    if state_type is None or (isinstance(state_type, type) and issubclass(state_type, BaseModel)):
        return _build_rules(state_type)
    raise ConfigError(f"state_type must be a pydantic model class, not {state_type!r}.")


@functools.lru_cache(maxsize=256)
def _build_rules(model: type[BaseModel] | None) -> StateRules:
    return StateRules(model)
