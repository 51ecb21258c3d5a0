"""How an optimizer's state is exported, sent and resharded."""
