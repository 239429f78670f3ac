"""Receipts, replay, and checks of whole models."""
