"""Engines that generate, behind one interface."""
