"""Decisions that need measurements: equivalent forms, fp16 and int8."""
