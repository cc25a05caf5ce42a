// Finds the planar motion under which points read given values in a grid, with Ceres.
// Usage: ceres_grid FILE ROWS COLUMNS POINTS SOLVER REPEATS THREADS. Prints one JSON object.
// The file has the float32 samples by rows, then as doubles each point's row, column and value.

#include <ceres/ceres.h>
#include <ceres/cubic_interpolation.h>

#include <chrono>
#include <fstream>
#include <iostream>

using Samples = ceres::Grid2D<float>;

struct Point {
  double row, column, value;
};

struct Lookup {
  const ceres::BiCubicInterpolator<Samples>& grid;
  Point point;

  template <class T>
  bool operator()(const T* motion, T* out) const {
    const T cosine = cos(motion[2]), sine = sin(motion[2]);
    grid.Evaluate(cosine * point.row - sine * point.column + motion[0],
                  sine * point.row + cosine * point.column + motion[1], out);
    out[0] -= point.value;
    return true;
  }
};

int main(int, char** argv) {
  const int rows = std::stoi(argv[2]), columns = std::stoi(argv[3]);
  std::vector<float> samples(rows * columns);
  std::vector<Point> points(std::stoi(argv[4]));
  std::ifstream file(argv[1], std::ios::binary);
  file.read(reinterpret_cast<char*>(samples.data()), samples.size() * sizeof(float));
  if (!file.read(reinterpret_cast<char*>(points.data()), points.size() * sizeof(Point))) return 1;
  const Samples view(samples.data(), 0, rows, 0, columns);
  const ceres::BiCubicInterpolator<Samples> grid(view);

  double motion[3];
  ceres::Problem problem;
  for (const Point& point : points)
    problem.AddResidualBlock(new ceres::AutoDiffCostFunction<Lookup, 1, 3>(new Lookup{grid, point}),
                             nullptr, motion);
  ceres::Solver::Options options;
  ceres::StringToLinearSolverType(argv[5], &options.linear_solver_type);
  options.num_threads = std::stoi(argv[7]);
  options.logging_type = ceres::SILENT;
  ceres::Solver::Summary summary;
  std::cout.precision(17);
  std::cout << "{\"solve\":[";
  for (int repeat = 0; repeat <= std::stoi(argv[6]); ++repeat) {
    std::fill_n(motion, 3, 0.0);
    const auto began = std::chrono::steady_clock::now();
    ceres::Solve(options, &problem, &summary);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    if (repeat > 0) std::cout << (repeat > 1 ? "," : "") << taken.count();
  }
  std::cout << "],\"motion\":[" << motion[0] << "," << motion[1] << "," << motion[2] << "]}\n";
}
