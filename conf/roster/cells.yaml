# The hidden width equals the maze's cell count.
widths: ["${grouplearn.maze_cells:${env.layout}}"]
