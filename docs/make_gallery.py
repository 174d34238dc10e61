"""Run examples and shrink their pictures for gallery.md: python docs/make_gallery.py NAME ..."""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parent
SIZE, COLOURS = (900, 420), 64
FLAGS = {"convolutional": ["--device", "cpu"]}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as out:
            script = DOCS.parent / "examples" / f"{name}.py"
            subprocess.run([sys.executable, script, "--out", out, *FLAGS.get(name, [])], check=True)
            picture = Image.open(Path(out, f"{name}.png")).convert("RGB")
        picture.thumbnail(SIZE, Image.Resampling.LANCZOS)
        small = picture.quantize(COLOURS, Image.Quantize.FASTOCTREE)
        small.save(DOCS / "images" / "gallery" / f"{name}.png", optimize=True)
