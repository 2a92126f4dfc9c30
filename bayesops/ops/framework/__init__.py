"""What every op is built on: `FusedOp`, shapes, checks, lowerings and devices."""
