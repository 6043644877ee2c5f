"""A stop condition for verifiers 0.4, and so for prime-rl. Configs name it through `doomcut.verifiers`."""
