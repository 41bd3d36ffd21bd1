"""Calibration of any torch module: smoothing, compensated rounding and promotion, accepted only on its output."""

from .calibrate import Calibration, Settings, StockForm, calibrate
from .subject import Quantized, Run, Subject

__all__ = ["Calibration", "Quantized", "Run", "Settings", "StockForm", "Subject", "calibrate"]
