"""Training scripts that use only the public interface. Copy one as the start of your own."""
