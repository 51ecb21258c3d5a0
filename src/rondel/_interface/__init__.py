"""The functions that `rondel` exports, with Horovod's signatures."""
