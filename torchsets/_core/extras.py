"""Say what to install when an optional package is missing."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f'this needs {" and ".join(missing)}, of the extra "{extra}"; run: pip install '
            f"{' '.join(missing)}"
        )
