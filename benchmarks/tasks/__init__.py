"""Detection, segmentation and OCR: training of the originals, and slimc against the tuned quantizer."""

import os

# Offline, Ultralytics sends no analytics and fetches nothing. It reads these when it is imported.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
