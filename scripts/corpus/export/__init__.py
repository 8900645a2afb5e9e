"""Exporters: functions of a manifest entry and a path to write. A module is named after its environment."""

OPSET = 17
