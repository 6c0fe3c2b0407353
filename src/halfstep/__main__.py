"""``python -m halfstep``, which is also how ``torchrun -m halfstep`` starts it."""

from halfstep.cli.main import main

if __name__ == "__main__":
    main()
