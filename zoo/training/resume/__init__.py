"""What a resume point holds, and putting it back."""
