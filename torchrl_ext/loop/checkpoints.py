"""How a hook refuses a saved state that does not fit, before anything is loaded."""

from collections.abc import Mapping

from torchrl_ext.common.findings import Refusal

_MOST_NAMED = 5  # another task changes dozens of settings, and the first few tell the story


class CheckedState:
    """A module of a trainer that is shown its saved state before any component is loaded."""

    def state_dict(self) -> Mapping[str, object]:
        raise NotImplementedError

    def _check_state(self, state_dict: Mapping[str, object]) -> None:
        """Raise if the state cannot be loaded, and change nothing."""
        raise NotImplementedError


def check_settings(
    saved: Mapping[str, object], current: Mapping[str, object], on_purpose: str
) -> None:
    """Raise a ``Refusal`` that names the settings which differ, if any do.

    Args:
        saved: The settings of the saved run, by name.
        current: Those of this program. Only these names are compared.
        on_purpose: The end of a sentence that says how a program can change one.
    """
    changed = [name for name in current if saved.get(name) != current[name]][:_MOST_NAMED]
    if changed:
        raise Refusal(
            f"the run was saved with {_listed(saved, changed)}, and now has "
            f"{_listed(current, changed)}",
            fix="Set that back to go on with this run, or start a new run in another folder. To "
            f"change it on purpose in your own program, {on_purpose}.",
        )


def _listed(settings: Mapping[str, object], names: list[str]) -> str:
    return ", ".join(f"{name}={settings.get(name)}" for name in names)
