"""Say what to install when an optional package is missing."""

from importlib.util import find_spec


def require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(f"this needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")
