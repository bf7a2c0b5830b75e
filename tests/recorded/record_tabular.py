"""Records small models, and their outputs, with each minor release of XGBoost, LightGBM and scikit-learn.

    python tests/recorded/record_tabular.py build/releases [xgboost lightgbm scikit-learn]

It installs the releases under the given folder (about 8 GB), with micromamba and pip, and runs `tabular_cases.py` in
each. A library's cases go into one archive, since they are alike and pack far better together.
"""

import lzma
import os
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

HERE = Path(__file__).parent

# By the version of Python: what is installed beside every release that runs on it.
PACKAGES = {
    "3.8": "numpy==1.19.5 scipy==1.5.4 pandas==1.1.5 joblib==1.0.1 scikit-learn==0.23.2",
    "3.11": "numpy==1.26.4 scipy==1.11.4 pandas==2.1.4 joblib==1.4.2 scikit-learn==1.3.2 skops==0.10.0 setuptools<76",
    "3.12": "numpy==2.4.6 scipy pandas==2.3.3 joblib narwhals scikit-learn==1.7.2",
}
RELEASES = {
    "xgboost": {
        "3.8": "0.72.1 0.82 0.90 1.0.0 1.0.2 1.1.1 1.2.1 1.3.0.post0 1.3.1 1.4.2 1.5.2",
        "3.11": "1.6.2 1.7.6 2.0.3 2.1.4",
        "3.12": "3.0.5 3.1.3 3.2.0 3.3.0 3.4.1 3.5.0",
    },
    "lightgbm": {
        "3.8": "2.0.12 2.1.2 2.2.3 2.3.1 3.0.0 3.1.1 3.2.1 3.3.5",
        "3.11": "4.0.0 4.1.0 4.2.0 4.3.0 4.4.0 4.5.0",
        "3.12": "4.6.0 4.7.0",
    },
    "scikit-learn": {
        "3.8": "0.22.2.post1 0.23.2 0.24.2 1.0.2",
        "3.11": "1.1.3 1.2.2 1.3.2 1.4.2 1.5.2",
        "3.12": "1.6.1 1.7.2 1.8.0 1.9.1 1.10.0",
    },
}


def install(work, python_version, library, release):
    """Gives an interpreter, and the folder that holds the release."""
    prefix = work / f"python-{python_version}"
    python = prefix / "bin/python"
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    if not prefix.exists():
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, f"python={python_version}", "pip"], check=True)
        subprocess.run([*pip, *PACKAGES[python_version].split()], check=True)
    folder = work / f"{library}-{release}"
    if not folder.exists():
        subprocess.run([*pip, "--no-deps", "--target", folder, f"{library}=={release}"], check=True)
    return python, folder


def record(work, library):
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w") as bundle:
        for python_version, releases in RELEASES[library].items():
            for release in releases.split():
                python, folder = install(work, python_version, library, release)
                cases = folder / "cases.zip"
                environment = {**os.environ, "PYTHONPATH": f"{folder}:{HERE.parent}/helpers", "OMP_NUM_THREADS": "1"}
                subprocess.run([python, HERE / "tabular_cases.py", library, cases], env=environment, check=True)
                with zipfile.ZipFile(cases) as part:
                    for entry in part.namelist():
                        bundle.writestr(zipfile.ZipInfo(f"{release}/{entry}"), part.read(entry))
    (HERE / f"{library}.zip.xz").write_bytes(lzma.compress(packed.getvalue(), preset=9))


if __name__ == "__main__":
    for name in sys.argv[2:] or RELEASES:
        record(Path(sys.argv[1]).absolute(), name)
