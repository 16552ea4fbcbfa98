"""What every backend must do, on any cluster. `--bed` says where it runs."""
