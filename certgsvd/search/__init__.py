"""Proposes what the core checks. A fault here can give a loose bound, but no false one."""
