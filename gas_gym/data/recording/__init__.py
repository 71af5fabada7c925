"""Re-recording OGBench's datasets by its recipes, with nothing downloaded."""

from gas_gym.data.recording.recorder import record

__all__ = ["record"]
