"""Write the files that the examples read: `python examples/make_data.py FOLDER`.

digits.csv is scikit-learn's copy of the handwritten digits of Alpaydin and Kaynak (UCI). photo.png is a small grey
copy of its photograph china.jpg, by danielbuechele (CC BY 2.0).
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
folder.mkdir(parents=True, exist_ok=True)
table = load_digits(as_frame=True).frame.astype(int).rename(columns={"target": "digit"})
table.to_csv(folder / "digits.csv", index=False)
Image.fromarray(load_sample_image("china.jpg")).convert("L").resize((96, 64)).save(folder / "photo.png")
