"""The sandbox: what commands see of the machine, and where their writes go. Start reading at sandbox.py."""
