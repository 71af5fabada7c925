"""Lets `python -m gas_gym` stand in for `gas-gym`."""

from gas_gym.cli import main

if __name__ == "__main__":
    main()
