"""The one way between an env and a network. `bridge.py` joins the stages that the other modules define."""
