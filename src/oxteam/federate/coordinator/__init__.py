"""The coordinator: it holds no data, works out the layout, and passes on and adds up what the parties send."""
