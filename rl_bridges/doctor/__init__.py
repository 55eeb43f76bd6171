"""Finds the faults that show only when an env is vectorised, reseeded or sent to another process."""

from rl_bridges.doctor.examination import diagnose
from rl_bridges.doctor.report import Report

__all__ = ["Report", "diagnose"]
