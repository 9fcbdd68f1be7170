"""One virtual environment for each family of libraries, built on first use."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

# gpbasis is timed on the same Python and JAX as its JAX peers.
REQUIREMENTS = {
    "jax": ["gpjax==1.5.*", "tinygp==0.3.*", "--editable", str(HERE.parent)],
    "numpy": ["GPy==1.16.*", "matplotlib", "scikit-learn==1.9.*"],
    "torch": ["torch==2.13.0", "gpytorch==1.15.*"],
}
ENVIRONMENT_OF = {
    "gpbasis": "jax",
    "GPJax": "jax",
    "tinygp": "jax",
    "GPy": "numpy",
    "scikit-learn": "numpy",
    "GPyTorch": "torch",
    "NumPy": "numpy",
    "SciPy": "numpy",
}


def interpreter(library: str, jax_python: str, device: str) -> Path:
    """The Python that has `library`. GPJax needs `jax_python` to be 3.12 or later."""
    name = ENVIRONMENT_OF[library]
    folder, requirements = HERE / ".envs" / name, REQUIREMENTS[name]
    if device == "cuda" and name == "jax":
        requirements = ["jax[cuda13]", *requirements]
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    stamp, wanted = folder / "installed", " ".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Building the {name} environment", file=sys.stderr)
        base = jax_python if name == "jax" else sys.executable
        subprocess.run([base, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        stamp.write_text(wanted)
    return python
