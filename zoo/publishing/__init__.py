"""What goes to the Hub: the model card, the repo's contents and the push."""
