"""Calibration of any torch module: smoothing, compensated rounding and promotion, accepted only on its output."""

from .calibrate import Calibration, Settings, StockForm, calibrate
from .mixing import SizeLimit
from .subject import Run, Subject

__all__ = ["Calibration", "Run", "Settings", "SizeLimit", "StockForm", "Subject", "calibrate"]
