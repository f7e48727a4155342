"""Say what to install when an optional package is missing."""

from importlib.util import find_spec

_PACKAGES = {"sklearn": "scikit-learn"}


def require(*modules: str) -> None:
    if missing := [_PACKAGES.get(name, name) for name in modules if find_spec(name) is None]:
        raise ImportError(f"this needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")
