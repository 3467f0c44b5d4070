"""What the passes did and what backward keeps: the data, its recording, and a file a renderer."""
