"""Labels photographs with a file from `oxteam export`. It needs onnxruntime and Pillow, and neither torch nor oxteam.

python field_device.py model.onnx PHOTO...
"""

import csv
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

onnxruntime.disable_telemetry_events()
model = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
described = {key: json.loads(value) for key, value in model.get_modelmeta().custom_metadata_map.items()}
size = described["image_size"]

table = csv.writer(sys.stdout, lineterminator="\n")
table.writerow(["file", "label", "confidence"])
for path in sys.argv[2:]:
    with Image.open(path) as photo:
        if photo.mode.startswith(("I", "F")):
            sys.exit(f"{path} has more than 8 bits a value. Scale it to 8 bits first, or use `oxteam predict`.")
        # The model takes any size, such as a camera's frames. Shrinking as training did gives `predict`'s very digits.
        photo.draft("RGB", (2 * size, 2 * size))
        upright = ImageOps.exif_transpose(photo).convert("RGB")
        pixels = np.asarray(upright.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=3))
    probabilities = model.run(None, {"images": pixels[None]})[0][0]
    if described.get("multi_label"):
        label = ";".join(described["classes"][at] for at in np.flatnonzero(probabilities > 0.5))
        confidence = np.maximum(probabilities, 1 - probabilities).prod()  # that no label is wrong or missing
    else:
        label, confidence = described["classes"][probabilities.argmax()], probabilities.max()
    table.writerow([path, label, f"{confidence:.4f}"])
