"""The NPU back end: Peano and aiecc build, and XRT runs."""
