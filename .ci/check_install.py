"""Install the wheel, and then the repository by its git URL, and use each from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORES = ROOT.parent / "shared" / "data" / "diffusion_sorption"

NEED_A_FRAMEWORK = ["neuralode.compat.for_jax", "neuralode.compat.for_torch"]


def module_names() -> list[str]:
    paths = [path.relative_to(ROOT / "neuralode") for path in ROOT.glob("neuralode/**/*.py")]
    for folder in ("solvers", "adjoints"):
        paths += [path.relative_to(ROOT) for path in ROOT.glob(f"{folder}/**/*.py")]
    names = {".".join(("neuralode", *path.with_suffix("").parts)) for path in paths}
    return sorted(name.removesuffix(".__init__") for name in names)


def check(requirement: str, scratch: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", scratch / "venv"], check=True)
    python = str(scratch / "venv" / "bin" / "python")
    (packages,) = scratch.glob("venv/lib/*/site-packages")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, requirement], check=True)
    claimed = {path.name.split("-")[0] for path in packages.iterdir()}
    if claimed != {"neuralode"}:
        sys.exit(f"The install claims the names {claimed}.")
    # Dependencies are borrowed. A path added so does not bring the editable install with it.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(*arguments: str) -> None:
        subprocess.run([python, *arguments], cwd=scratch, check=True, stdout=subprocess.DEVNULL)

    run(
        "-c",
        f"import importlib.util\nfor name in {module_names()}:\n"
        f"    assert importlib.util.find_spec(name).origin.startswith({str(packages)!r}), name\n"
        f"    name in {NEED_A_FRAMEWORK} or importlib.import_module(name)",
    )
    examples: dict[str, list[str]] = {"diffusion_sorption.py": []}
    if CORES.is_dir():
        examples["tce_cores.py"] = [str(CORES)]
    for name, arguments in examples.items():
        shutil.copy(ROOT / "examples" / name, scratch)
        run(name, *arguments, "--out", "out")
        print(name, json.loads((scratch / "out" / "results.json").read_text()))


def main() -> None:
    os.environ.pop("PYTHONPATH", None)  # it could stand in for the install
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        build = [sys.executable, "-m", "build", "--outdir", scratch, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL, cwd=scratch)
        check(str(next(scratch.glob("*.whl"))), scratch / "wheel")
        check(f"git+{ROOT.as_uri()}", scratch / "git")


if __name__ == "__main__":
    main()
