"""Chains of ops that only move, select or retype elements."""
