"""`python -m hybrid_ep` is the `hybrid-ep` command."""

from hybrid_ep.cli import main

if __name__ == "__main__":
    main()
