// Solves a plain g2o pose graph with Ceres, in g2o's own error.
// Usage: ceres_driver GRAPH POSES_OUT REPEATS THREADS. Prints one JSON object.

#include <ceres/ceres.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <sstream>

template <int Dim>
using Root = Eigen::Matrix<double, Dim, Dim>;

struct Planar {
  static constexpr int kSize = 3, kDim = 3;
  double z[3];
  Root<3> root;

  template <class T>
  bool operator()(const T* a, const T* b, T* out) const {
    const T dx = b[0] - a[0], dy = b[1] - a[1], c = cos(a[2]), s = sin(a[2]);
    const T x = c * dx + s * dy - z[0], y = c * dy - s * dx - z[1], turn = b[2] - a[2] - z[2];
    const double zc = std::cos(z[2]), zs = std::sin(z[2]);
    const Eigen::Matrix<T, 3, 1> error(zc * x + zs * y, zc * y - zs * x,
                                       turn - 2 * M_PI * floor(turn / (2 * M_PI) + 0.5));
    Eigen::Map<Eigen::Matrix<T, 3, 1>>{out} = root * error;
    return true;
  }
  static ceres::Manifold* manifold() { return nullptr; }
  static void normalize(double*) {}
};

struct Spatial {
  static constexpr int kSize = 7, kDim = 6;
  double z[7];
  Root<6> root;

  template <class T>
  bool operator()(const T* a, const T* b, T* out) const {
    using Point = Eigen::Matrix<T, 3, 1>;
    const Eigen::Quaternion<T> from_a = Eigen::Quaternion<T>(a + 3).conjugate();
    const Eigen::Quaternion<T> from_z = Eigen::Quaterniond(z + 3).conjugate().cast<T>();
    const Eigen::Quaternion<T> turn = from_z * (from_a * Eigen::Quaternion<T>(b + 3));
    Eigen::Matrix<T, 6, 1> error;
    error << from_z * Point(from_a * Point(Point(b) - Point(a)) - Eigen::Vector3d(z)),
        turn.vec() * (turn.w() < 0.0 ? -1.0 : 1.0);
    Eigen::Map<Eigen::Matrix<T, 6, 1>>{out} = root * error;
    return true;
  }
  static ceres::Manifold* manifold() {
    return new ceres::ProductManifold<ceres::EuclideanManifold<3>, ceres::EigenQuaternionManifold>;
  }
  static void normalize(double* pose) { Eigen::Map<Eigen::Vector4d>(pose + 3).normalize(); }
};

double megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;)
    if (double kilobytes; word == field && status >> kilobytes) return kilobytes / 1024;
  return 0;
}

template <class Edge>
void run(char** argv) {
  const double baseline = megabytes("VmRSS:");
  std::vector<double> guess, poses;
  std::vector<std::tuple<int, int, Edge>> edges;
  std::ifstream file(argv[1]);
  for (std::string tag; file >> tag;) {
    int a, b;
    Edge edge;
    file >> a;
    if (tag[0] == 'E') file >> b;
    for (double& number : edge.z) file >> number;
    Edge::normalize(edge.z);
    if (tag[0] == 'V') {
      guess.insert(guess.end(), edge.z, edge.z + Edge::kSize);
      continue;
    }
    Root<Edge::kDim> information;
    for (int i = 0; i < Edge::kDim; ++i)
      for (int j = i; j < Edge::kDim; ++j) file >> information(j, i);
    edge.root = information.llt().matrixU();
    edges.emplace_back(a, b, edge);
  }

  ceres::Solver::Options options;
  options.linear_solver_type = ceres::SPARSE_NORMAL_CHOLESKY;
  options.initial_trust_region_radius = 1e12;
  options.max_num_iterations = 200;
  options.num_threads = std::stoi(argv[4]);
  options.logging_type = ceres::SILENT;
  ceres::Solver::Summary summary;
  std::ostringstream seconds;
  double peak = 0;
  for (int repeat = 0; repeat <= std::stoi(argv[3]); ++repeat) {
    poses = guess;
    ceres::Problem problem;
    ceres::Manifold* manifold = Edge::manifold();
    for (size_t at = 0; at < poses.size(); at += Edge::kSize)
      problem.AddParameterBlock(&poses[at], Edge::kSize, manifold);
    for (const auto& [a, b, edge] : edges)
      problem.AddResidualBlock(
          new ceres::AutoDiffCostFunction<Edge, Edge::kDim, Edge::kSize, Edge::kSize>(new Edge(edge)),
          nullptr, &poses[a * Edge::kSize], &poses[b * Edge::kSize]);
    problem.SetParameterBlockConstant(poses.data());
    const auto began = std::chrono::steady_clock::now();
    ceres::Solve(options, &problem, &summary);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    if (repeat == 0) peak = megabytes("VmHWM:") - baseline;
    else seconds << (repeat > 1 ? "," : "") << taken.count();
  }
  std::ofstream(argv[2], std::ios::binary)
      .write(reinterpret_cast<const char*>(poses.data()), poses.size() * sizeof(double));
  std::cout << "{\"solve\":[" << seconds.str() << "],\"read\":[],\"iterations\":"
            << summary.iterations.size() - 1 << ",\"megabytes\":" << peak << "}\n";
}

int main(int, char** argv) {
  std::string first_tag;
  std::ifstream(argv[1]) >> first_tag;
  first_tag == "VERTEX_SE2" ? run<Planar>(argv) : run<Spatial>(argv);
}
