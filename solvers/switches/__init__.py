"""The discrete choices in `f`: finding them, holding them within a step, and crossing them."""
